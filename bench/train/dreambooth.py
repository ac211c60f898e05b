"""A step of DreamBooth: a UNet learns to denoise a few images that share a prompt."""

from typing import Any

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel


class DreamBooth:
    """As diffusers' own script has it: the frozen models are cast, and run at every step."""

    def __init__(self, config: dict[str, Any], dtype: torch.dtype):
        self.unet: Any = UNet2DConditionModel(**config["unet"])
        self.vae: Any = AutoencoderKL(**config["vae"])
        self.text_encoder: Any = CLIPTextModel(CLIPTextConfig(**config["text"]))
        for frozen in (self.vae, self.text_encoder):
            nn.Module.to(frozen.requires_grad_(False).eval(), dtype)
        with torch.device("cpu"):
            self._scheduler = DDPMScheduler()
        self._dtype = dtype

    def loss(self, unet: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        images = batch["pixel_values"].to(self._dtype)
        with torch.autocast(images.device.type, enabled=False):
            latents = self.vae.encode(images).latent_dist.sample() * self.vae.config.scaling_factor
            prompts = self.text_encoder(batch["input_ids"])[0]
        noise = torch.randn_like(latents)
        last = self._scheduler.config.num_train_timesteps
        times = torch.randint(last, (len(latents),), device=latents.device)
        guess = unet(self._scheduler.add_noise(latents, noise, times), times, prompts).sample
        return nn.functional.mse_loss(guess.float(), noise.float())
