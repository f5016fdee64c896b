"""Simulated targets: recorded or synthetic distributions, sampled with the lab's sampler and watermarks."""

from tests.support.simulation.model import Router, SimulatedModel
from tests.support.simulation.recording import Recording, load_recording
from tests.support.simulation.synthetic import build_synthetic_recording

__all__ = ["Recording", "Router", "SimulatedModel", "build_synthetic_recording", "load_recording"]
