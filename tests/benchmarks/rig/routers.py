"""The Rust routers that llmflow is compared with: SMG and vllm-router."""

import subprocess
import sys

from tests.support.processes import free_port
from tests.support.real import INSTALLED

SMG_VERSION, VLLM_ROUTER_VERSION = "1.13.0", "0.1.17"
ROUTERS = INSTALLED / "routers"
# The name that the upstreams list, since neither router renames a model.
ROUTERS_MODEL = "smollm2"
# Each listens before it has found its workers. This path answers 200 once it has.
READY_PATH = "/readiness"


def install_routers():
    if not all((ROUTERS / "bin" / program).exists() for program in ("smg", "vllm-router")):
        wanted = f"smg=={SMG_VERSION}", f"vllm-router=={VLLM_ROUTER_VERSION}"
        print(f"Installing {' and '.join(wanted)} into {ROUTERS}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", ROUTERS], check=True)
        subprocess.run([ROUTERS / "bin/pip", "install", "-q", *wanted], check=True)


def smg_command(port, urls, policy="round_robin"):
    # Or it would try to download the model's tokenizer.
    offline = "--disable-tokenizer-autoload"
    return [ROUTERS / "bin/smg", "launch", offline, "--log-level", "warn", *_flags(port, urls, policy)]


def vllm_router_command(port, urls, policy="round_robin"):
    return [ROUTERS / "bin/vllm-router", "--log-level", "warning", *_flags(port, urls, policy)]


def _flags(port, urls, policy):
    """Unless told, they may listen on every address, for their metrics too."""
    metrics = "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()
    return "--host", "127.0.0.1", "--port", port, *metrics, "--policy", policy, "--worker-urls", *urls
