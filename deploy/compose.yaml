# `make up` runs this with a generated token, and adds compose.gpu.yaml if the host has a GPU.
name: markprobe

x-service: &service
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  restart: ${MARKPROBE_RESTART_POLICY:-unless-stopped}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  stop_grace_period: 30s

services:
  triton:
    build:
      context: ..
      dockerfile: deploy/triton/Dockerfile
    command: [tritonserver, --model-repository=/models, --grpc-address=0.0.0.0, --grpc-port=8001,
              --allow-http=false, --allow-metrics=false]
    environment:
      MARKPROBE_LAB_MODEL: ${MARKPROBE_LAB_MODEL:-}
      MARKPROBE_LAB_DTYPE: ${MARKPROBE_LAB_DTYPE:-}
      MARKPROBE_LAB_DEVICE: ${MARKPROBE_LAB_DEVICE:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["127.0.0.1:${MARKPROBE_TRITON_PORT:-8001}:8001"]
    volumes: ["models:/cache"]
    # Triton passes tensors to the Python backend in shared memory. Docker's default size is 64 MB.
    shm_size: 2gb
    restart: ${MARKPROBE_RESTART_POLICY:-unless-stopped}
    init: true
    healthcheck:
      test: [CMD, python3, /opt/markprobe/health.py, "127.0.0.1:8001"]
      interval: 10s
      # The first start downloads the model.
      start_period: 30m

  analysis:
    <<: *service
    command: [markprobe, serve, analysis, --listen, "0.0.0.0:50052"]
    environment:
      MARKPROBE_HOME: /data
      MARKPROBE_TOKEN: ${MARKPROBE_TOKEN:?make up generates one}
    ports: ["127.0.0.1:${MARKPROBE_ANALYSIS_PORT:-50052}:50052"]
    volumes: ["audits:/data"]
    healthcheck:
      test: [CMD, python3, /opt/markprobe/health.py, "127.0.0.1:50052"]
      interval: 10s
      start_period: 1m

  probe:
    <<: *service
    command: [markprobe, serve, probe, --listen, "0.0.0.0:50051", --config, /etc/markprobe/markprobe.toml]
    environment:
      MARKPROBE_ANALYSIS: analysis:50052
      MARKPROBE_TOKEN: ${MARKPROBE_TOKEN:?make up generates one}
    ports: ["127.0.0.1:${MARKPROBE_PROBE_PORT:-50051}:50051"]
    volumes: ["./markprobe.toml:/etc/markprobe/markprobe.toml:ro"]
    depends_on:
      triton: {condition: service_healthy}
      analysis: {condition: service_healthy}
    healthcheck:
      test: [CMD, python3, /opt/markprobe/health.py, "127.0.0.1:50051"]
      interval: 10s
      start_period: 1m

volumes:
  audits:
  models:
