"""train.diffusion, and the reuse of frozen encoders' outputs."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import accl
from accl import train
from accl.train import _stages
from accl.train.reuse import Reuse
from tiny_models import batch


class Encoder(nn.Linear):
    def __init__(self, dropout=0.0):
        super().__init__(16, 4)
        self.rows, self.dropout = 0, dropout
        self.requires_grad_(False)

    def forward(self, x, shift=0):
        self.rows += len(x)
        y = nn.functional.dropout(super().forward(x), self.dropout) + shift
        return {"y": y, "more": (y.sum(1), None)}


def reusing(most_bytes=1 << 20, **options):
    _stages.add(encoder := Encoder(**options), Reuse(most_bytes))
    return encoder


def test_only_new_samples_run_in_whatever_order_they_come(device):
    encoder, x = reusing().to(device), batch(0, device=device)
    x[7] = x[0]
    x[7, 3] = x[7, 3].nextafter(x.new_tensor(9))
    expected = nn.Linear.forward(encoder, x)
    for rows, new in [([0, 1, 2], 3), ([2, 0, 1], 0), ([3, 1, 3], 1), ([7, 0, 4], 2), ([1, 2], 2)]:
        before, outputs = encoder.rows, encoder(x[rows])
        assert encoder.rows - before == new
        torch.testing.assert_close(
            outputs, {"y": expected[rows], "more": (expected[rows].sum(1), None)}
        )
        outputs["y"].zero_()  # The job may change what it is given.


def test_nothing_stale_is_returned():
    encoder, x = reusing(), batch(0)
    first = encoder(x)["y"]
    torch.testing.assert_close(encoder(x, shift=1)["y"], first + 1)
    with torch.autocast("cpu"):
        assert encoder(x)["y"].dtype == torch.bfloat16
    encoder.bias += 2
    torch.testing.assert_close(encoder(x)["y"], first + 2)
    encoder.bias.data += 1
    torch.testing.assert_close(encoder(x)["y"], first + 3)
    assert encoder(x.clone().requires_grad_())["y"].requires_grad
    assert encoder.requires_grad_(True)(x)["y"].requires_grad


def test_random_outputs_are_not_reused_and_a_full_cache_keeps_what_it_has(capfd):
    encoder, x = reusing(dropout=0.5), batch(0)
    assert not torch.equal(encoder(x)["y"], encoder(x)["y"])
    assert capfd.readouterr().err.count("is not reused") == 1
    encoder = reusing(most_bytes=3 * 20)
    encoder(x), encoder(x), encoder(x)
    assert encoder.rows == 8 + 5 + 5


@pytest.mark.slow
def test_dreambooth_keeps_its_losses_and_encodes_each_image_once(device):
    from diffusers.models.attention_processor import AttnProcessor

    from accl.bench.train.catalog import MODELS
    from accl.bench.train.dreambooth import DreamBooth

    def run(speed_up):
        torch.manual_seed(0)
        with device:
            booth = DreamBooth(MODELS["dreambooth-tiny"].config, torch.float32)
            images, prompt = torch.rand(4, 3, 16, 16), torch.randint(99, (1, 9)).repeat(2, 1)
        booth.unet.set_attn_processor(AttnProcessor())
        optimizer, losses, encoded = torch.optim.AdamW(booth.unet.parameters(), lr=1e-3), [], []
        for layer in (booth.vae.encoder.conv_in, booth.text_encoder.get_input_embeddings()):
            layer.register_forward_hook(lambda _, x, y: encoded.append(len(y)))
        if speed_up:
            train.diffusion(booth.unet, booth.vae, booth.text_encoder, optimizer, compile=False)
            train.compile(booth.unet, modes=["channels-last"])
            with pytest.raises(accl.InvalidArgumentError, match="a diffusers model"):
                train.diffusion(booth.text_encoder)
        for step in range(6):
            inputs = {"pixel_values": images[[step % 4, 3]], "input_ids": prompt}
            losses.append(booth.loss(booth.unet, inputs))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return booth.unet, torch.stack(losses), sum(encoded)

    (unet, ours, few), (_, theirs, many) = run(True), run(False)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
    assert (few, many) == (4 + 2, 24)
    assert {type(each).__name__ for each in unet.attn_processors.values()} == {"AttnProcessor2_0"}
    assert [*map(list, train.compile_status(unet).seconds.values())] == [["eager", "channels-last"]]


@pytest.mark.slow
def test_the_example_saves_what_the_plain_script_would(tmp_path, monkeypatch):
    from diffusers import DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
    from PIL import Image
    from transformers import CLIPTokenizer

    from accl.bench.train.catalog import MODELS
    from accl.bench.train.dreambooth import DreamBooth

    booth = DreamBooth(MODELS["dreambooth-tiny"].config, torch.float32)
    words = {"<|startoftext|>": 0, "a</w>": 1, "<|endoftext|>": 2}
    tokenizer = CLIPTokenizer(vocab=words, merges=[], model_max_length=8)
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    StableDiffusionPipeline(
        booth.vae, booth.text_encoder, tokenizer, booth.unet, scheduler, None, None, None, False
    ).save_pretrained(tmp_path / "model")
    for color in ("red", "blue", "gray"):
        Image.new("RGB", (24, 20), color).save(tmp_path / f"{color}.png")

    def tuned(flag):
        flags = f"--side 16 --batch 2 --steps 4 --lr 1e-4 --prompt a {flag}".split()
        folders = ["--model", tmp_path / "model", "--images", tmp_path, "--output", tmp_path / flag]
        monkeypatch.setattr(sys, "argv", ["dreambooth.py", *flags, *map(str, folders)])
        runpy.run_path(
            str(Path(__file__).parents[2] / "examples/dreambooth.py"), run_name="__main__"
        )
        return UNet2DConditionModel.from_pretrained(tmp_path / flag / "unet").conv_out.weight

    ours, plain, start = tuned("--no-compile"), tuned("--plain"), booth.unet.conv_out.weight
    assert (ours - plain).norm() < 0.05 * (plain - start).norm()


def test_nothing_stale_is_returned_after_training():
    encoder, x = reusing(), batch(0)
    encoder(x)
    encoder.requires_grad_(True)(x)["y"].sum().backward()
    torch.optim.SGD(encoder.parameters(), lr=1, fused=True).step()
    torch.testing.assert_close(encoder.requires_grad_(False)(x)["y"], nn.Linear.forward(encoder, x))


@pytest.mark.slow
def test_nothing_stale_is_returned_after_an_adapter_changes():
    peft = pytest.importorskip("peft")
    encoder, x = nn.Sequential(nn.Linear(16, 4)), batch(0)
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, encoder).requires_grad_(False)
    _stages.add(encoder, Reuse(1 << 20))
    for change in (lambda: encoder[0].scale_layer(2), lambda: encoder[0].enable_adapters(False)):
        encoder(x), change()
        torch.testing.assert_close(encoder(x), encoder[0](x))
