"""Stages that run after the verdict and measure a watermark: its family, context width, δ, γ and strength."""
