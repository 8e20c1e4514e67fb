"""The flags that say where a job runs, and joining or leaving a job of several processes."""

import contextlib
import errno
import faulthandler
import os
import socket
import subprocess
import sys
import threading
from typing import NoReturn

from absl import flags

from trainer.cli import launcher
from trainer.core import console
from trainer.core.errors import ConfigError, RunError

_CLUSTERS = {
    "slurm": "SLURM_JOB_ID",
    "ompi": "OMPI_MCA_orte_hnp_uri",
    "k8s": "KUBERNETES_SERVICE_HOST",
    "tpu": None,
}
_BY_HAND = ("coordinator", "num_processes", "process_id")
_HEARTBEAT_SECONDS, _GOODBYE_SECONDS = 30, 20


def define_flags(values: flags.FlagValues) -> None:
    def integer(name: str, text: str, least: int, default: int | None = None) -> None:
        flags.DEFINE_integer(name, default, text, least, flag_values=values)

    integer("cpu_devices", "Run on this many virtual CPU devices in each process.", 1)
    integer("processes", "Start this many processes on this machine.", 1)
    flags.DEFINE_string(
        "coordinator", None, "HOST:PORT of process 0, to join a job by hand.", values
    )
    integer("num_processes", "The number of processes in that job.", 1)
    integer("process_id", "This process's index in that job.", 0)
    flags.DEFINE_enum(
        "cluster", None, list(_CLUSTERS), "Let JAX find the job's other processes.", values
    )
    integer("join_timeout", "Seconds to wait for the other processes to start (300).", 1, 300)


def start(values: flags.FlagValues) -> None:
    """Sets up this process's devices. With `--processes`, it runs the workers and exits instead."""
    _check(values)
    place = launcher.place_in_job()
    if place is None and (values.processes or 1) > 1:
        raise SystemExit(launcher.run_workers(values.processes))
    if values.cpu_devices:
        os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    if values.cpu_devices:
        jax.config.update("jax_num_cpu_devices", values.cpu_devices)
    address, count, index = place or [values[name].value for name in _BY_HAND]
    if address is None and values.cluster is None:
        return
    # JAX's own handler would swallow SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    is_loopback = (address or "").startswith(("127.", "localhost:", "[::1]"))
    if address and index == 0:
        _check_port_is_free(address if is_loopback else f":{address.rpartition(':')[2]}")
    # JAX's own timeout aborts with a stack dump, so this one comes first.
    deadline = threading.Timer(values.join_timeout, _give_up, [address, index, values.join_timeout])
    deadline.daemon = True
    deadline.start()
    try:
        jax.distributed.initialize(
            address,
            count,
            index,
            # Processes on one machine take one GPU each.
            local_device_ids=[place[2]] if place and not values.cpu_devices else None,
            cluster_detection_method=_detection_method(values.cluster),
            coordinator_bind_address=address if is_loopback else None,
            initialization_timeout=values.join_timeout + _GOODBYE_SECONDS,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=_GOODBYE_SECONDS,
        )
    except (RuntimeError, ValueError, KeyError) as error:
        raise RunError(f"Could not join the job: {error}") from None
    finally:
        deadline.cancel()
    if place is None:
        _explain_abort()
    _keep_stdout_for_results()
    if jax.process_index() > 0:
        console.mute()


def leave(status: int, *, with_peers: bool) -> NoReturn:
    """Exits. JAX's own exit waits for the peers, which may be dead or waiting for this process."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    jax = sys.modules.get("jax")
    is_job = jax is not None and jax.distributed.is_initialized()
    # A failure may leave a compilation running, which would abort Python's own shutdown.
    is_busy = status != 0 and any(thread.daemon for thread in threading.enumerate())
    if not is_job and not is_busy:
        sys.exit(status)
    if jax is not None and is_job and with_peers:
        with contextlib.suppress(RuntimeError):
            jax.distributed.shutdown()
    os._exit(status)


def _check(values: flags.FlagValues) -> None:
    by_hand = [f"--{name}" for name in _BY_HAND if values[name].value is not None]
    if values.processes and (by_hand or values.cluster):
        other = by_hand[0] if by_hand else "--cluster"
        raise ConfigError(f"--processes starts a job of its own, so it cannot go with {other}.")
    if by_hand and not values.cluster and len(by_hand) < len(_BY_HAND):
        raise ConfigError(
            "To join a job, give all of --coordinator, --num_processes and --process_id."
        )
    host, _, port = (values.coordinator or "").rpartition(":")
    if values.coordinator is not None and not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ConfigError(f"--coordinator must be HOST:PORT, but got {values.coordinator!r}.")
    if values.num_processes and (values.process_id or 0) >= values.num_processes:
        raise ConfigError(f"--process_id must be below --num_processes={values.num_processes}.")
    sign = _CLUSTERS.get(values.cluster)
    if sign and sign not in os.environ:
        raise ConfigError(
            f"--cluster {values.cluster} needs a job that it started, but ${sign} is not set."
        )
    if values["join_timeout"].present and not (by_hand or values.cluster or values.processes):
        raise ConfigError("--join_timeout would be ignored in a job of one process.")


def _detection_method(cluster: str | None) -> str:
    if cluster != "tpu":
        return cluster or "deactivate"
    # JAX tells TPU pods under Kubernetes from those on Compute Engine.
    is_gke = {"TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES"} & os.environ.keys()
    return "gketpu" if is_gke else "gcetpu"


def _check_port_is_free(address: str) -> None:
    """gRPC would share the port with another job's coordinator, and mix up their processes."""
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        why = "something else is using it" if error.errno == errno.EADDRINUSE else error.strerror
        raise ConfigError(
            f"Process 0 cannot listen on port {port}: {why}. Give --coordinator another port."
        ) from None


def _give_up(address: str | None, index: int | None, seconds: int) -> None:
    who = "This process" if index is None else f"Process {index}"
    console.say(
        f"error: {who} waited {seconds} s{f' at {address}' if address else ''}, and the job is "
        "still incomplete. Check that every process has started, with the same --coordinator and "
        "--num_processes and a --process_id of its own, or raise --join_timeout."
    )
    os._exit(1)


def _explain_abort() -> None:
    """JAX aborts when it misses a peer. No Python runs after that, so a shell has the last word."""
    if faulthandler.is_enabled() or os.name != "posix":
        return
    message = (
        "error: JAX has ended this process, as it does when another process of the job has died "
        "or stopped answering. Launch the job again to resume it."
    )
    dump, to_dump = os.pipe()
    script = 'read -r line; case $line in *Aborted*) echo "$0" >&2; esac'
    subprocess.Popen(["/bin/sh", "-c", script, message], stdin=dump, stdout=subprocess.DEVNULL)
    os.close(dump)
    faulthandler.enable(to_dump, all_threads=False)


def _keep_stdout_for_results() -> None:
    """Gloo reports each connection on file descriptor 1. Python's own stdout moves elsewhere."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", 1, sys.stdout.encoding, sys.stdout.errors)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
