import shutil
import warnings

import pytest

import relume

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from hub_models import MODELS, make, output  # noqa: E402
from pretrained import distilgpt2  # noqa: E402
from torch_support import bits, launch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")
QWEN = "Qwen3MoeForCausalLM"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    for name in MODELS:
        make(name).save_pretrained(root / name, max_shard_size="5KB" if name == QWEN else "1GB")
    return root


def edited(folder, destination, edit):
    shutil.copytree(folder, destination, ignore=shutil.ignore_patterns("model*"))
    tensors = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    save_file(edit(tensors), destination / "model.safetensors")
    return destination


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", MODELS)
def test_a_folder_restores_into_the_class_that_wrote_it(folders, name, device):
    with torch.device(device):
        model = make(name, seed=1)
    generator = torch.get_rng_state()
    assert relume.restore(folders / name, model) is model
    assert torch.equal(generator, torch.get_rng_state())
    assert bits(model) == bits(make(name))
    assert torch.equal(output(model), output(make(name)))


def test_the_model_may_be_an_item_or_be_built(folders):
    target = {"net": relume.Build(lambda state, saved: make(QWEN, seed=1)), "step": 3}
    state = relume.restore(folders / QWEN, target, sources={"net": ""}, keep=["step"])
    assert bits(state["net"]) == bits(make(QWEN))


def test_the_options_apply_as_to_any_source(folders):
    model = make(QWEN, seed=1, vocab_size=40).to(torch.bfloat16)
    relume.restore(folders / QWEN, model, cast=True, grow=["**/embed_tokens.weight", "lm_head"])
    for name, saved in make(QWEN).to(torch.bfloat16).state_dict().items():
        assert torch.equal(model.state_dict()[name][: len(saved)], saved), name


@pytest.mark.parametrize("file", ["state.pt", "state.safetensors"])
def test_a_plain_state_dict_is_not_converted(tmp_path, file):
    relume.save(tmp_path / file, make(QWEN).state_dict())
    assert bits(relume.restore(tmp_path / file, make(QWEN, seed=1))) == bits(make(QWEN))


def test_old_names_and_old_buffers_are_understood(folders, tmp_path):
    def as_once_saved(tensors):
        old = {k.replace("LayerNorm.weight", "LayerNorm.gamma"): v for k, v in tensors.items()}
        return old | {"bert.embeddings.position_ids": torch.arange(4)}

    name = "BertForMaskedLM"
    folder = edited(folders / name, tmp_path / "old", as_once_saved)
    assert bits(relume.restore(folder, make(name, seed=1))) == bits(make(name))


def test_a_base_model_takes_its_part_and_the_head_is_named(folders):
    name = "ViTForImageClassification"
    model = make(name, seed=1).vit
    with pytest.raises(relume.ContractError, match=r"unexpected in the target: classifier"):
        relume.restore(folders / name, model)
    relume.restore(folders / name, model, unexpected="ignore")
    assert bits(model) == bits(make(name).vit)


@pytest.mark.parametrize(
    ("lacking", "message"),
    [
        ("experts.3.down_proj", r"down_proj.*\(11, 8, 4\)"),
        ("experts.3.up_proj", "parts of .*gate_up_proj do not fit together"),
        ("q_proj", "q_proj"),
    ],
)
def test_a_folder_that_lacks_a_weight_changes_nothing(folders, tmp_path, lacking, message):
    folder = edited(
        folders / QWEN, tmp_path / "torn", lambda x: {k: x[k] for k in x if lacking not in k}
    )
    model = make(QWEN, seed=1)
    with pytest.raises(relume.ContractError, match=message):
        relume.restore(folder, model)
    assert bits(model) == bits(make(QWEN, seed=1))


def test_check_leaves_a_meta_model_as_it_was(folders):
    with torch.device("meta"):
        model = make(QWEN)
    assert relume.check(folders / QWEN, model).ok
    assert model.model.rotary_emb.inv_freq.is_meta
    assert model.state_dict().keys() == make(QWEN).state_dict().keys()


def test_buffers_that_to_empty_left_undefined_are_named(folders):
    name = "MixtralForCausalLM"
    model = make(name).to_empty(device="cpu")
    model.model.rotary_emb.inv_freq.fill_(7)
    with pytest.warns(relume.InexactWarning, match=r"rotary_emb\.inv_freq.*to_empty"):
        relume.restore(folders / name, model)
    assert bits(model) == bits(make(name))


def test_a_conversion_that_takes_arithmetic_is_refused(folders, monkeypatch):
    from transformers.core_model_loading import MergeModulelist

    merge = MergeModulelist.convert

    def doubled(*arguments, **options):
        return {key: tensor.mul_(2) for key, tensor in merge(*arguments, **options).items()}

    monkeypatch.setattr(MergeModulelist, "convert", doubled)
    with pytest.raises(relume.UnsupportedError, match="from_pretrained"):
        relume.restore(folders / QWEN, make(QWEN))


def restore_sharded(folders):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import fully_shard

    for name in (QWEN, "ViTForImageClassification", "MixtralForCausalLM"):
        with torch.device("meta"):
            model = make(name)
        layers = model.base_model.layers
        layers[0] = fully_shard(checkpoint_wrapper(layers[0]))
        fully_shard(model)
        with warnings.catch_warnings(action="error", category=relume.InexactWarning):
            relume.restore(folders / name, model)
        assert bits(model) == bits(make(name))
        assert torch.equal(output(model), output(make(name)))
    return True


def test_each_rank_of_fsdp2_reads_its_shards_on_the_meta_device(folders):
    assert launch(2, restore_sharded, folders) == [True, True]


def test_distilgpt2_restores_though_it_has_attention_masks():
    folder = distilgpt2()
    expected = transformers.GPT2LMHeadModel.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(expected.config).eval()
    relume.restore(folder, model)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert torch.equal(output(model), output(expected))
