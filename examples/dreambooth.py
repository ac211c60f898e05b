"""Teaches Stable Diffusion a subject from a few photos, with accl.train.

    python examples/dreambooth.py --model FOLDER --images photos --prompt "sks dog" --output out
    accl run torchrun --nproc-per-node 8 examples/dreambooth.py ...

It needs diffusers and transformers. One call differs from a plain script: --plain leaves it out.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from diffusers import DDPMScheduler, StableDiffusionPipeline
from PIL import Image, ImageOps
from torch.nn.parallel import DistributedDataParallel

from accl import train


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", required=True, help="a Stable Diffusion 1 or 2 pipeline")
    parser.add_argument("--images", required=True, type=Path, help="a folder of photos")
    parser.add_argument("--prompt", required=True, help="what they show")
    parser.add_argument("--output", required=True, help="a folder for the tuned pipeline")
    parser.add_argument("--side", type=int, default=512, help="of the square crops (512)")
    parser.add_argument("--batch", type=int, default=5, help="images for each rank (5)")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--lr", type=float, default=5e-6)
    parser.add_argument("--no-compile", action="store_true", help="it takes minutes, once")
    parser.add_argument("--plain", action="store_true", help="without accl.train")
    return parser.parse_args()


def load_images(folder: Path, side: int) -> torch.Tensor:
    files = [
        f for f in sorted(folder.glob("*")) if f.suffix.lower() in Image.registered_extensions()
    ]
    if not files:
        raise SystemExit(f"{folder} has no images")
    upright = (ImageOps.exif_transpose(Image.open(file)).convert("RGB") for file in files)
    pixels = torch.from_numpy(np.stack([ImageOps.fit(image, (side, side)) for image in upright]))
    return pixels.permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def main() -> None:
    flags, rank, on_gpu = parse_flags(), int(os.environ.get("RANK", 0)), torch.cuda.is_available()
    device, dtype = torch.device("cpu"), torch.float32
    if on_gpu:
        device, dtype = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), torch.float16
        torch.cuda.set_device(device)
    images = load_images(flags.images, flags.side)
    pipeline = StableDiffusionPipeline.from_pretrained(flags.model, dtype=torch.float32)
    scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
    unet = model = pipeline.unet.to(device).train()
    vae = pipeline.vae.requires_grad_(False).to(device, dtype)
    text_encoder = pipeline.text_encoder.requires_grad_(False).to(device, dtype)
    if "RANK" in os.environ:
        dist.init_process_group()
        model = DistributedDataParallel(unet)
    optimizer = torch.optim.AdamW(model.parameters(), lr=flags.lr)
    scaler = torch.amp.GradScaler(device.type, enabled=on_gpu)

    if not flags.plain:
        train.diffusion(model, vae, text_encoder, optimizer, compile=not flags.no_compile)

    words = pipeline.tokenizer(
        [flags.prompt] * flags.batch, padding="max_length", truncation=True, return_tensors="pt"
    ).input_ids.to(device)
    torch.manual_seed(rank)
    for step in range(flags.steps):
        start = time.perf_counter()
        batch = images[torch.randint(len(images), (flags.batch,))].to(device, dtype)
        latents = vae.encode(batch).latent_dist.sample() * vae.config.scaling_factor
        noise = torch.randn_like(latents)
        times = torch.randint(scheduler.config.num_train_timesteps, (flags.batch,), device=device)
        wants_velocity = scheduler.config.prediction_type == "v_prediction"
        target = scheduler.get_velocity(latents, noise, times) if wants_velocity else noise
        prompts = text_encoder(words)[0]
        with torch.autocast(device.type, torch.float16, enabled=on_gpu):
            guess = model(scheduler.add_noise(latents, noise, times), times, prompts).sample
        loss = torch.nn.functional.mse_loss(guess.float(), target.float())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if rank == 0 and (step % 50 == 0 or step == flags.steps - 1):
            print(f"step {step}: loss {loss.item():.4f}, {time.perf_counter() - start:.3f} s")
    if rank == 0:
        pipeline.save_pretrained(flags.output)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
