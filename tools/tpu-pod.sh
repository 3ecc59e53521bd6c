#!/bin/bash
# tools/tpu-pod.sh NAME ZONE python recipes/geonames.py --out gs://BUCKET/runs/geonames
#
# Runs the command on every host of a TPU pod, from a clone in ~/hypdist with pip install -e ".[tpu,gcs]" done.
# After a preemption, make the pod again, at any size, and repeat this.
set -euo pipefail
name=$1 zone=$2
shift 2
gcloud compute tpus tpu-vm ssh "$name" --zone "$zone" --worker all \
    --command "cd hypdist && $(printf '%q ' "$@") --cluster auto"
