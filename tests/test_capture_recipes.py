"""The capture recipes name what each producer's source has. They need devices, so they cannot be run here."""

from support import ROOT

PAGE = (ROOT / "docs/capture.md").read_text(encoding="utf-8")


def test_the_switch_for_mstx_is_given_for_torch_npu_7_1_too():
    """`_ExperimentalConfig` has only `msprof_tx` in 7.1, and gains `mstx` in 7.2."""
    assert "`msprof_tx=True`" in PAGE
    assert "`mstx=True`" in PAGE


def test_the_megatron_recipe_records_shapes_and_names_the_folder_of_the_traces():
    """As in megatron/training/training.py of Megatron Core 0.17."""
    assert "--pytorch-profiler-collect-shapes" in PAGE
    assert "--tensorboard-dir DIR/tensorboard" in PAGE
    assert "`DIR/torch_profile`" in PAGE
