# Assigns all GPUs to Triton, which runs one lab model instance on each. Requires the NVIDIA Container Toolkit.
services:
  triton:
    environment:
      # With `cuda`, the model fails to load if no GPU is usable.
      MARKPROBE_LAB_DEVICE: ${MARKPROBE_LAB_DEVICE:-cuda}
      # Passed through from the host only if it is set there.
      CUDA_VISIBLE_DEVICES:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
