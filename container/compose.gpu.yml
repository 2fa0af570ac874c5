# docker compose -f docker-compose.yml -f container/compose.gpu.yml up
#
# Needs the NVIDIA driver and the NVIDIA Container Toolkit on the host.
services:
  train:
    build:
      target: gpu
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
