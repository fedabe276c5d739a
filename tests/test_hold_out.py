"""hold_out= in [net] makes a validation split where the data has none."""

import json
import shutil
from pathlib import Path

from datasets import TINY_YOLO, voc_folder
from helpers import write_cfg

from darkpy.data.sources import open_for
from darkpy.formats.files import files_in
from darkpy.graph.architecture import Architecture

HOLDING_OUT = TINY_YOLO.replace("[net]", "[net] hold_out=.25")


def images_by_split(data):
    catalog = open_for(Architecture(write_cfg(HOLDING_OUT)), data)
    return {role: {Path(image).name for image in catalog.listing(name).images} for role, name in catalog.roles.items()}


def test_the_split_is_the_same_after_a_move_and_a_reordering():
    voc_folder("pets", {"train": 20, "test": 4})
    before = images_by_split("pets")
    assert {role: len(images) for role, images in before.items()} == {"train": 15, "valid": 5, "test": 4}
    assert len(set.union(*before.values())) == 24

    shutil.move("pets", "elsewhere")
    listed = Path("elsewhere/ImageSets/Main/train.txt")
    listed.write_text("\n".join(reversed(listed.read_text().split())))
    assert images_by_split("elsewhere") == before


def test_a_validation_split_of_the_data_wins():
    splits = images_by_split(voc_folder("pets", {"train": 20, "val": 2}))
    assert {role: len(images) for role, images in splits.items()} == {"train": 20, "valid": 2}


def test_check_train_and_valid_agree_on_it_and_leave_the_folder_alone(cli):
    voc_folder("pets", {"train": 20, "test": 4})
    files = files_in("pets")
    cfg = write_cfg(HOLDING_OUT)

    report = json.loads(cli("check", "--data", "pets", cfg, "--json").out)
    assert [split["images"] for split in report["splits"].values()] == [15, 5, 4]
    assert not any("left out" in notice for notice in report["notices"])

    trained = cli("train", cfg, "--data", "pets", "--device", "cpu")
    assert "Data: 15 images" in trained.err
    assert "validation mAP" in trained.err

    scored = cli("valid", cfg, trained.out.strip(), "--data", "pets", "--device", "cpu")
    assert "split valid" in scored.out + scored.err
    assert "5/5" in scored.err
    assert files_in("pets") == files
