"""`darkpy.check`."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from darkpy.data.preview import preview
from darkpy.data.splits import TRAIN
from darkpy.debug.table import Table, Tabular
from darkpy.errors import DarkpyError, log, suggesting_keywords
from darkpy.formats.files import PathLike
from darkpy.formats.overwriting import refuse_overwriting
from darkpy.graph.architecture import Architecture
from darkpy.runtime.drawing import save_picture
from darkpy.training.data_report import DataReport, report_on


@dataclass(repr=False)
class CheckReport(Tabular):
    """What `darkpy check --json` prints, and in `counts` the rows of its table."""

    classes: list[str]
    splits: dict[str, dict[str, int]]  # the "images" and "boxes" of each
    problems: list[str]
    notices: list[str]
    counts: list[tuple[object, ...]]

    def as_record(self) -> dict[str, object]:
        return {"classes": self.classes, "splits": self.splits, "problems": self.problems, "notices": self.notices}

    def table(self) -> Table:
        footer = "\n".join([*self.notices, *(self.problems or ["No problems."])])
        return Table(self.counts, "<" + ">" * len(self.splits), footer)


@suggesting_keywords
def check(
    data: PathLike, cfg: PathLike | None = None, *, split: str | None = None, draw: PathLike | None = None
) -> CheckReport:
    """Decodes every image of a dataset, counts its boxes, and lists its problems. Those raise no error.

    `cfg` is the network that the data is meant for. With one, and if there are no problems, `draw` names a picture
    for 16 augmented training samples.
    """
    architecture = Architecture(cfg) if cfg else None
    if draw and not architecture:
        raise DarkpyError("--draw needs a CFG, whose augmentation it shows")
    report = report_on(Path(data), architecture, split)
    if draw and architecture and not report.problems:
        images = [sample.path for dataset in report.splits.values() for sample in dataset.samples]
        refuse_overwriting(draw, cfg, data, *images)
        dataset = report.splits.get(TRAIN) or next(iter(report.splits.values()))
        save_picture(preview(dataset, architecture), Path(draw))
        log.info(f"Drew {draw}.")
    splits = {
        name: {"images": len(dataset.samples), "boxes": sum(len(sample.classes) for sample in dataset.samples)}
        for name, dataset in report.splits.items()
    }
    return CheckReport(report.classes, splits, report.problems, report.notices, _counts(report))


def _counts(report: DataReport) -> list[tuple[object, ...]]:
    datasets = report.splits.values()
    counts = [Counter(c for sample in dataset.samples for c in sample.classes.tolist()) for dataset in datasets]
    named = any(dataset.names for dataset in datasets)
    rows: list[tuple[object, ...]] = [
        ("", *report.splits),
        ("images", *(len(dataset.samples) for dataset in datasets)),
        ("labels", *(count.total() for count in counts)),
        ("difficult", *(sum(int(sample.difficult.sum()) for sample in dataset.samples) for dataset in datasets)),
    ]
    for class_id, name in enumerate(report.classes):
        own = [count[class_id] for count in counts]
        if named or any(own):
            rows.append((f"  {class_id} {name if named else ''}", *own))
    return rows
