"""Darknet's own commands, as typed, with the defaults and printed lines of AlexeyAB's fork where the forks differ."""

import argparse
from pathlib import Path

from darkpy.errors import DarkpyError, log, suggestion

HELP = "Darknet's commands also work as typed: yolo, detect, detector and classifier."
USAGE = {  # the words after each command; brackets mark the optional ones
    "detect": "cfg weights [image]",
    "yolo test": "cfg weights [image]",
    "yolo train": "cfg [weights]",
    "yolo valid": "cfg weights",
    "detector test": "data cfg weights [image]",
    "detector demo": "data cfg weights [image]",
    "detector train": "data cfg [weights]",
    "detector valid": "data cfg weights",
    "detector map": "data cfg weights",
    "detector calc_anchors": "data",
    "classifier predict": "data cfg weights [image]",
    "classifier train": "data cfg [weights]",
    "classifier valid": "data cfg weights",
}
FAMILIES = {command.split()[0] for command in USAGE}
SWITCHES = "-nogpu -dont_show -ext_output -letter_box -clear -map -show -save_labels"
VALUES = {
    float: "-thresh -iou_thresh -hier",
    int: "-i -c -t -points -width -height -num_of_clusters",
    Path: "-out -out_filename",
}
# darkpy's own options, so that the advice in its messages holds here too.
TRAINING_OPTIONS = {
    "--data": Path,
    "--split": str,
    "--backup": Path,
    "--batch": int,
    "--subdivisions": int,
    "--max-batches": int,
    "--stop-at": int,
    "--seed": int,
}
TRAINING_SWITCHES = ("--resume", "--overwrite")


def is_meant(arguments: list[str]) -> bool:
    return bool(arguments) and arguments[0] in (*FAMILIES, "-i", "-nogpu")


def parse(arguments: list[str]) -> argparse.Namespace:
    usage = "\n       ".join(f"darkpy {command} {words.upper()}" for command, words in USAGE.items())
    parser = argparse.ArgumentParser("darkpy", usage, allow_abbrev=False)
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    for flag in SWITCHES.split():
        parser.add_argument(flag, action="store_true")
    for kind, flags in VALUES.items():
        for flag in flags.split():
            parser.add_argument(flag, type=kind)
    for flag, kind in TRAINING_OPTIONS.items():
        parser.add_argument(flag, type=kind)
    for flag in TRAINING_SWITCHES:
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--names", type=Path)
    parser.add_argument("--device")
    args = parser.parse_intermixed_args(arguments)

    length = 1 if args.words[:1] == ["detect"] else 2
    args.command = " ".join(args.words[:length])
    given = args.words[length:]
    names_data = len(given) > 1 and given[1].endswith(".cfg")  # `yolo train DATA CFG`, as guides to YOLOv1 have it
    if args.command == "yolo train" and names_data:
        log.info("With a .data file, `yolo train` is `detector train`.")
        args.command = "detector train"
    if args.command not in USAGE:
        raise DarkpyError(
            f"{args.command or 'that'} is not a command that darkpy has. {suggestion(args.command, USAGE)}"
        )
    wanted = USAGE[args.command].split()
    if not sum(word[0] != "[" for word in wanted) <= len(given) <= len(wanted):
        raise DarkpyError(f"usage: darkpy {args.command} {USAGE[args.command].upper()}")
    _refuse_misplaced_options(args, takes_data="data" in wanted)
    args.weights = None
    args.image = None
    for word, value in zip(wanted, given, strict=False):
        setattr(args, word.strip("[]"), Path(value))
    args.video = given[-1] if args.image else None  # as typed, since a URL is no path

    if args.device is None:
        args.device = _device(args)
    args.resize = "letterbox" if args.letter_box else None
    return args


def _device(args: argparse.Namespace) -> str:
    if args.nogpu or (args.i or 0) < 0:
        return "cpu"
    return f"cuda:{args.i}" if args.i else "auto"


def _refuse_misplaced_options(args: argparse.Namespace, takes_data: bool) -> None:
    def is_given(flag: str) -> bool:
        value = getattr(args, flag.lstrip("-").replace("-", "_"))
        return value is not None and value is not False

    misplaced = ["--names"] if args.command.endswith("train") else [*TRAINING_OPTIONS, *TRAINING_SWITCHES]
    if takes_data and args.data:
        raise DarkpyError(f"`{args.command}` has no --data. Give {args.data} in place of its DATA.")
    if args.command not in ("detect", "detector test", "yolo test"):
        misplaced.append("-save_labels")
    for flag in filter(is_given, misplaced):
        raise DarkpyError(f"{flag} does not apply to `{args.command}`")
    if args.clear and args.resume:
        raise DarkpyError("-clear starts a run again, and --resume continues it. Leave one out.")


def run(arguments: list[str]) -> int:
    """Gives the exit status."""
    args = parse(arguments)
    from darkpy.cli.darknet import commands, scores

    action = {
        "train": commands.train,
        "predict": commands.predict,
        "demo": commands.demo,
        "calc_anchors": commands.calc_anchors,
        "valid": scores.valid,
        "map": scores.mean_average_precision,
    }.get(args.command.split()[-1], commands.detect)
    return action(args) or 0
