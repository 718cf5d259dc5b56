"""Which modules are taken for the same."""

import csv

import pytest

from msprof_cli.compare.names import parse, similarities
from support import public, report, run
from support.scene import flat, repeated
from support.scene_files import ascend, nsys

BY_NAME = ("exact", "rule", "fuzzy")


@pytest.fixture
def match(tmp_path):
    """For two scenes: each matched baseline module, with its partner and how it was found."""

    def match(baseline, candidate, *options):
        paths = nsys(tmp_path / "gpu", baseline), ascend(tmp_path / "npu", candidate)
        rows = report("calibrate", "--baseline", *paths, *options)["tables"]["modules"]
        return {
            row["baseline_path"].removeprefix("Model/"): (row["candidate_path"].removeprefix("Model/"), row["match"])
            for row in rows
            if row["match"] != "none" and row["baseline_path"] not in ("Model", "(no module)")
        }

    return match


def tree(**children):
    """A model from nested dictionaries, whose leaves are kernel names."""

    def call(scene, children):
        for name, inside in children.items():
            with scene.module(name):
                call(scene, inside) if isinstance(inside, dict) else scene.op("aten::op", inside, 10)

    return repeated(lambda scene: call(scene, children), 2)


def names_match(one, other):
    one, other = parse(one), parse(other)
    return one.signature == other.signature and similarities([one], [other])[0, 0] >= 0.8


def test_names_from_public_source_code():
    with public("names.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["kind"] == "module"]
    same, other = ([names_match(r["gpu_name"], r["npu_name"]) for r in rows if r["same"] == label] for label in "10")
    assert sum(same) >= 0.95 * len(same) > 0
    assert other and not any(other)


@pytest.mark.parametrize(
    ("gpu", "npu", "same"),
    [
        ("LlamaMLP", "TurboLlamaMLP", True),
        ("QKVParallelLinear", "AscendQKVParallelZetaLinear", True),
        ("RMSNorm", "NPURMSNorm", True),
        ("RowParallelLinear", "AscendColumnParallelLinear", False),
        ("ColumnParallelLinear", "MergedColumnParallelLinear", False),
        ("Qwen2MLP", "Qwen2VisionMLP", False),
        ("BertAttention", "BertAttentionOutput", False),
        ("Conv1d", "Conv2d", False),
    ],
)
@pytest.mark.sweep(4)
def test_an_unknown_qualifier_is_tolerated_but_not_another_role_or_head(match, gpu, npu, same):
    found = match(flat(**{gpu: 10}), flat(**{npu: 10}))
    assert (found[gpu][1] in BY_NAME) if same else not found


def test_the_threshold_changes_the_outcome(match):
    scenes = flat(LlamaMLP=10), flat(TurboLlamaMLP=10)
    assert match(*scenes) == {"LlamaMLP": ("TurboLlamaMLP", "fuzzy")}
    assert match(*scenes, "--fuzzy-threshold", 0.99) == {}


def test_a_wrapper_on_one_side_is_looked_through(match):
    inner = {"Net": {"Linear": "gemm"}}
    found = match(tree(**inner), tree(NewKindOfEngine=inner))
    assert found["Net/Linear"] == ("NewKindOfEngine/Net/Linear", "exact")


def test_attribute_paths_match_class_names_by_place_and_work(match):
    def layer(n):
        own = f"model.layers.{n}"
        return {
            f"{own}.input_layernorm": "rms_norm_kernel",
            f"{own}.self_attn": {f"{own}.self_attn.qkv_proj": "gemm", f"{own}.self_attn.attn": "flash_fwd"},
            f"{own}.mlp": {f"{own}.mlp.act_fn": "act_and_mul_kernel", f"{own}.mlp.down_proj": "gemm"},
        }

    classes = {
        "AscendRMSNorm": "RmsNorm",
        "Qwen3Attention": {"QKVParallelLinear": "MatMulV2", "Attention": "FusedInferAttentionScore"},
        "Qwen3MLP": {"SiluAndMul": "SwiGlu", "RowParallelLinear": "MatMulV2"},
    }
    gpu = tree(model={f"model.layers.{n}": layer(n) for n in range(2)})
    npu = tree(Qwen3Model={f"Qwen3DecoderLayer_{n}": classes for n in range(2)})
    found = {left.rpartition("/")[2]: right.rpartition("/")[2] for left, (right, _) in match(gpu, npu).items()}
    assert found == {
        "model": "Qwen3Model",
        "layers": "Qwen3DecoderLayer",
        "input_layernorm": "AscendRMSNorm",
        "self_attn": "Qwen3Attention",
        "qkv_proj": "QKVParallelLinear",
        "attn": "Attention",
        "mlp": "Qwen3MLP",
        "act_fn": "SiluAndMul",
        "down_proj": "RowParallelLinear",
    }


def test_fused_modules_are_compared_at_their_parent(tmp_path):
    gpu = nsys(tmp_path / "gpu", flat(LayerNormLinear=30))
    npu = ascend(tmp_path / "npu", flat(LayerNorm=15, Linear=25))
    rows = report("calibrate", "--baseline", gpu, npu)["tables"]["modules"]
    assert [row["compared_at"] for row in rows if row["match"] == "none"] == ["Model"] * 3
    assert "pooled   30.0 us    40.0 us  +10.0 us" in run("calibrate", "--baseline", gpu, npu, "--top", 15).stdout


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ('Alpha = "Beta"\n"Model/Beta" = "alpha"', {"Alpha": ("Beta", "manual"), "Beta": ("Alpha", "manual")}),
        ("Alpha = false", {"Beta": ("Beta", "exact")}),
    ],
)
def test_a_map_overrides_matching(match, tmp_path, lines, expected):
    (path := tmp_path / "map.toml").write_text(f"[modules]\n{lines}")
    gpu, npu = flat(Alpha=10, Beta=20), flat(Alpha=30, Beta=40)
    assert match(gpu, npu, "--map", path) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[modules]\nAlhpa = "Alpha"', "The nearest is 'Alpha'"),
        ('[modules]\nAlpha = "Beta"\nBeta = "Beta"', "twice"),
        ("version = 2\n[modules]", "newer"),
        ("[modules", "not valid TOML"),
    ],
)
def test_a_wrong_map_is_refused(tmp_path, text, cause):
    (path := tmp_path / "map.toml").write_text(text)
    profile = nsys(tmp_path / "gpu", flat(Alpha=10, Beta=20))
    assert cause in run("calibrate", "--baseline", profile, profile, "--map", path, status=3).stderr


@pytest.mark.slow
def test_thousands_of_siblings_still_match_by_rule(match):
    names = [f"Linear{number}" for number in range(2100)]
    found = match(flat(1, **dict.fromkeys(names, 5)), flat(1, **{f"Ascend{name}": 5 for name in reversed(names)}))
    assert found == {name: (f"Ascend{name}", "rule") for name in names}
