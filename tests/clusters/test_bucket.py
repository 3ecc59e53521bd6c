"""A flat bucket, on an emulator, through the libraries that would reach a real one."""

import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.processes import PIPES, eventually, succeed, training
from tests.small_run import logged

pytestmark = pytest.mark.slow

EMULATOR = "127.0.0.1:9023"
ENVIRONMENT = {
    "STORAGE_EMULATOR_HOST": f"http://{EMULATOR}",
    "TENSORSTORE_GCS_HTTP_URL": f"http://{EMULATOR}",
    "TENSORSTORE_GCS_BACKEND": "gcs",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "FSSPEC_GCS_TOKEN": "anon",
    # No library looks for credentials, or for the cloud's metadata service.
    "NO_GCE_CHECK": "true",
    **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], EMULATOR),
}

SESSION = """
import json, signal, sys, hypdist, pytest
from hypdist.cli import main
from hypdist.runs import lock, logs
from hypdist.runs.folder import RunFolder
train, run, log = sys.argv[1:], RunFolder("gs://bucket/run"), logs.Logs.training
logs.Logs.training = lambda *args: (log(*args), args[1] == 25 and signal.raise_signal(signal.SIGTERM))
with pytest.raises(SystemExit, match="143"):
    main(train)
steps = [run.steps()]
with lock.locked(run), pytest.raises(SystemExit, match="2"):
    main(train)
main(train)
main(["export", "gs://bucket/run", "gs://bucket/export"])
answers = [hypdist.load(f"gs://bucket/{name}").predict(["key3"]) for name in ("run", "export")]
losses = [(line["step"], line["loss"]) for line in run.logged() if "loss" in line]
events = sorted(path.name[:6] for path in run.events.iterdir())
print(json.dumps([[*steps, run.steps()], answers, losses, events]))
"""


@pytest.mark.skipif(not importlib.util.find_spec("gcp_storage_emulator"), reason="needs the extra clusters")
def test_a_run_in_a_bucket_starts_resumes_and_is_exported(host, folder, alone, tmp_path):
    options = f"start --host 127.0.0.1 --port {EMULATOR[-4:]} --default-bucket bucket --in-memory --quiet"
    command = host.command(sys.executable, "-m", "gcp_storage_emulator", *options.split())
    emulator = subprocess.Popen(command, cwd=tmp_path)
    try:
        probe = host.command("bash", "-c", f": </dev/tcp/{EMULATOR.replace(':', '/')}")
        eventually(lambda: not subprocess.run(probe, capture_output=True).returncode, seconds=60)
        more = "--out gs://bucket/run --mesh 1x1 --keep-checkpoints 1 --profile 2:3"
        command = host.command(sys.executable, "-c", SESSION, *training(folder, "unused", *more.split()))
        ((_, output, said),) = succeed(
            [subprocess.Popen(command, env=os.environ | ENVIRONMENT, cwd=tmp_path, **PIPES)]
        )
    finally:
        emulator.kill()
        emulator.wait()
    (stopped, finished), (of_run, of_export), losses, events = json.loads(output.splitlines()[-1])
    assert stopped == [20, 26] and finished[-1] == 40 and 26 not in finished
    assert "in use by another run" in said and "resuming at step 26" in said
    assert of_run == of_export and events == ["events", "plugin"] and not any(tmp_path.glob("gs*"))
    np.testing.assert_allclose(losses, logged(alone, "loss"), rtol=1e-4)
