"""train.unpad, and the other parts on transformers' models."""

import copy

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from accl import train
from accl.train._models import repeated_blocks
from accl.train.padding import DECODERS, ENCODERS
from tiny_transformers import gradients, language_model, padded

sides = pytest.mark.parametrize("side", ["right", "left"])
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def tokens_seen(model):
    seen, table = [], model.get_input_embeddings()
    table.forward = lambda x: seen.append(x.numel()) or type(table).forward(table, x)
    return seen


def check_exact(model, batch, tokens):
    ours = train.unpad(copy.deepcopy(model))
    gradients(ours, batch)
    seen = tokens_seen(ours)
    (got, got_gradients), (expected, expected_gradients) = (
        gradients(m, batch) for m in (ours, model)
    )
    torch.testing.assert_close(got.loss, expected.loss, **CLOSE)
    torch.testing.assert_close(got_gradients, expected_gradients, **CLOSE)
    real = batch["attention_mask"].bool() if got.logits.dim() == 3 else ...
    torch.testing.assert_close(got.logits[real], expected.logits[real], **CLOSE)
    assert seen == [tokens] and list(ours.state_dict()) == list(model.state_dict())


@sides
@pytest.mark.parametrize("family", DECODERS + ENCODERS)
def test_the_loss_and_gradients_stay_and_only_real_tokens_run(device, family, side):
    model = language_model(family, "ForCausalLM" if family in DECODERS else "ForMaskedLM")
    # With padding on the left, a decoder predicts the first word from the last pad.
    pads = 3 * (side == "left" and family in DECODERS)
    check_exact(model.to(device), padded(side=side, device=device), 25 + pads)


@sides
@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification"])
def test_other_heads(family, head, side):
    model, batch = language_model(family, head, classifier_dropout=0), padded(side=side)
    by_token = head == "ForTokenClassification"
    batch["labels"] = batch["labels"].clamp(max=1) if by_token else torch.tensor([0, 1, 1, 0])
    pools_a_pad = (family, side, by_token) == ("bert", "left", False)
    check_exact(model, batch, 48 if pools_a_pad else 25)


def test_eager_attention_holes_empty_rows_and_given_positions():
    batch = padded((9, 0, 12, 5))
    batch["attention_mask"][0, 4] = 0
    batch["labels"][0, 4:6] = -100
    batch["position_ids"] = 2 * torch.arange(12)[None]
    check_exact(language_model(attention="eager"), batch | {"num_items_in_batch": 7}, 25)


def test_the_work_falls_with_the_tokens():
    def operations(model):
        gradients(model, padded())
        with FlopCounterMode(display=False) as counter:
            gradients(model, padded())
        return counter.get_total_flops()

    assert operations(train.unpad(language_model())) < 0.53 * operations(language_model())


def test_outputs_keep_their_form_and_generation_its_cache():
    plain, batch = language_model(), padded(side="left")
    model, real = train.unpad(copy.deepcopy(plain)), batch.pop("labels") >= 0
    gradients(model, padded())
    options = {"return_dict": False, "output_hidden_states": True, "use_cache": False}
    for got, expected in zip(
        *(m(*batch.values(), **options)[1] for m in (model, plain)), strict=True
    ):
        torch.testing.assert_close(got[real], expected[real], **CLOSE)
    texts = [m.eval().generate(**batch, max_new_tokens=3, do_sample=False) for m in (model, plain)]
    assert torch.equal(*texts)


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        ({"family": "mixtral"}, {}, "and not mixtral"),
        ({"family": "mistral", "sliding_window": 4}, {}, "sliding window"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "rotary"),
        ({}, {"labels": padded()["input_ids"]}, "its padding has labels"),
        ({"attention": "eager"}, padded(side="left"), "left padding"),
        ({}, {"shift_labels": padded()["labels"]}, "given shift_labels"),
    ],
)
def test_what_cannot_be_exact_is_left_with_a_message(model, change, message, capfd):
    check_exact(language_model(**model), padded() | change, 48)
    assert capfd.readouterr().err.count(message) == 1


@pytest.mark.parametrize("masked", [True, False])
def test_a_loss_of_the_jobs_own_is_watched_for_reading_the_padding(masked, capfd):
    model, batch = train.unpad(language_model("bert", "")), padded()
    seen, weights = tokens_seen(model), batch["attention_mask"] if masked else torch.ones(1, 1)
    del batch["labels"]
    for _ in range(2):
        (model(**batch).last_hidden_state * weights[..., None]).square().sum().backward()
    assert seen == [48, 25 if masked else 48]
    assert ("reads the outputs at the padding" in capfd.readouterr().err) != masked


@pytest.mark.parametrize("change", ["loss", "hook"])
def test_a_job_that_needs_the_padding_late_gets_it(change):
    model, batch = train.unpad(language_model("bert", "")), padded()
    seen, weights = tokens_seen(model), batch["attention_mask"]
    del batch["labels"]
    for step in range(22):
        if step == 20 and change == "loss":
            weights = torch.ones(1, 1)
        elif step == 20:
            model.encoder.register_forward_hook(lambda *_: None)
        (model(**batch).last_hidden_state * weights[..., None]).sum().backward()
    assert seen[19:] == [25, 25 if change == "loss" else 48, 48]


@pytest.mark.gpu
@sides
@pytest.mark.parametrize("family", ["llama", "qwen2", "bert"])
def test_the_flash_kernel_is_as_close_to_float32_as_the_padded_model_is(family, side):
    head = "ForMaskedLM" if family == "bert" else "ForCausalLM"
    model, batch = language_model(family, head).cuda(), padded((90, 3, 200, 1), side, "cuda")

    def flat(model, narrow):
        with torch.autocast("cuda", torch.bfloat16, enabled=narrow):
            return torch.cat([each.flatten() for each in gradients(model, batch)[1].values()])

    exact, theirs = flat(model, False), flat(model, True)
    gradients(train.unpad(model), batch)
    ours = flat(model, True)
    assert (ours - exact).norm() < min(2 * (theirs - exact).norm(), 0.1 * exact.norm())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_with_its_own_gradient_checkpointing_compiles_whole():
    model = language_model(num_hidden_layers=1)
    model.gradient_checkpointing_enable()
    train.compile(model, backend="aot_eager")
    for _ in range(4):
        gradients(model, padded())
    status = train.compile_status(model)
    assert not status.blocks and [*map(list, status.seconds.values())] == [["eager", "default"]]


def test_blocks_are_found():
    config = transformers.ResNetConfig(depths=[2, 1], hidden_sizes=[8, 16], embedding_size=8)
    assert list(repeated_blocks(transformers.ResNetModel(config))) == [
        f"encoder.stages.{stage}.layers.{layer}" for stage, layer in [(0, 0), (0, 1), (1, 0)]
    ]
    assert list(repeated_blocks(language_model("mixtral"))) == ["model.layers.0", "model.layers.1"]


@pytest.mark.slow
def test_all_parts_together_under_trainer(device, tmp_path):
    def run(speed_up):
        model = language_model(num_hidden_layers=3).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        if speed_up:
            train.mixed_precision(model, train.fused_optimizer(optimizer))
            train.compile(train.unpad(model), backend="aot_eager")
            batch = padded((64,) * 8, device=device)
            least = train.recompute(model, lambda: gradients(model, batch)).options[-1].peak
            assert train.recompute(model, lambda: gradients(model, batch), least).blocks
        arguments = transformers.TrainingArguments(
            tmp_path / str(speed_up),
            max_steps=5,
            save_steps=5,
            logging_steps=1,
            gradient_accumulation_steps=2,
            per_device_train_batch_size=4,
            bf16=True,
            use_cpu=device.type == "cpu",
            report_to=[],
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            lambda rows: padded([len(row["input_ids"]) for row in rows]),
            [{"input_ids": [0] * (2 + index % 13), "unused": ""} for index in range(40)],
            optimizers=(optimizer, None),
        )
        trainer.train()
        log = [[each["loss"], each["grad_norm"]] for each in trainer.state.log_history[:-1]]
        return model, torch.tensor(log)

    (model, ours), (_, theirs) = run(True), run(False)
    torch.testing.assert_close(ours, theirs, rtol=0.05, atol=0)
    status = train.compile_status(model)
    assert status.done and status.dynamic and status.reason is None and all(status.seconds.values())
    loaded = type(model).from_pretrained(tmp_path / "True/checkpoint-5", dtype=torch.float32)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), check_device=False)


def test_compile_keeps_the_attention_of_rows_whose_positions_start_again():
    batch = padded((8, 8)) | {"attention_mask": None, "position_ids": torch.arange(8)[None] % 4}
    assert train.compile(language_model())(**batch).loss == language_model()(**batch).loss


def test_a_loss_that_also_reads_the_padding_is_exact_from_the_first_step():
    def loss(model):
        outputs = model(**padded())
        (total := outputs.loss + outputs.logits.square().mean()).backward()
        return total

    model, expected = train.unpad(language_model()), loss(language_model())
    assert [loss(model) for _ in range(3)] == [expected] * 3


@pytest.mark.parametrize("change", ["attention", "hook", "neftune", "empty row"])
def test_later_changes_to_the_job_keep_its_loss(change):
    def loss(convert):
        pools = change == "empty row"
        model = convert(
            language_model(head="ForSequenceClassification" if pools else "ForCausalLM")
        )
        labels = {"labels": torch.tensor([0, 1, 1, 0])} if pools else {}
        gradients(model, padded() | labels)
        if change == "attention":
            model.set_attn_implementation("eager")
        elif change == "hook":
            model.model.norm.register_forward_hook(lambda _, x, y: y - y[:, :1])
        elif change == "neftune":
            transformers.integrations.neftune.activate_neftune(model, 5)
        return model(**padded((9, 3, 12, 0 if pools else 1)) | labels).loss

    assert loss(train.unpad) == loss(lambda model: model)


@pytest.mark.slow
def test_a_lora_model_stays_packed_while_its_blocks_are_tried():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(language_model(), peft.LoraConfig(target_modules=["q_proj"]))
    seen = tokens_seen(train.compile(train.unpad(model), backend="eager"))
    for _ in range(5):
        gradients(model, padded())
    assert train.compile_status(model).blocks and seen[0] == 48 and set(seen[1:]) == {25}
