"""One engine's run, in a process of its own. It reads `job.json` in a folder, and writes `result.json` there."""

import gc
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from conformance.loopback import free_port

gc.set_threshold(100_000)  # collections would slow the import of vLLM


def offline(job: dict[str, Any]) -> dict[str, Any]:
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    gc.freeze()  # vLLM collects many times as it starts, and would walk all that it has imported
    llm = LLM(**job["engine"], disable_log_stats=False)
    answers = []
    for batch in job["batches"]:
        outputs = llm.generate(
            [{"prompt_token_ids": request["prompt"]} for request in batch],
            [SamplingParams(**request["sampling"], logprobs=0, ignore_eos=True) for request in batch],
            lora_request=[LoRARequest("tuned", 1, job["adapter"]) if request["adapted"] else None for request in batch],
            use_tqdm=False,
        )
        for output in outputs:
            tokens, logprobs = output.outputs[0].token_ids, output.outputs[0].logprobs
            chosen = [step[token].logprob for token, step in zip(tokens, logprobs, strict=True)]
            answers.append({"tokens": list(tokens), "logprobs": chosen})
    counters = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    llm.llm_engine.engine_core.shutdown()
    return {"answers": answers, "counters": counters}


def served(job: dict[str, Any]) -> dict[str, Any]:
    import openai

    port = free_port()
    model = job["engine"].pop("model")
    flags = [f"--{name}={x if isinstance(x, str) else json.dumps(x)}" for name, x in job["engine"].items()]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with subprocess.Popen([*command, *flags]) as server:
        try:
            _wait_for(port, server)
            return {"answers": [_ask(client, model, request) for batch in job["batches"] for request in batch]}
        finally:
            server.terminate()


def _wait_for(port: int, server: subprocess.Popen[bytes]) -> None:
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.5)
    sys.exit("The server ended before it listened.")


def _ask(client: Any, model: str, request: dict[str, Any]) -> dict[str, Any]:
    extras = request["sampling"] | {"ignore_eos": True, "return_token_ids": True}
    choice = client.completions.create(model=model, prompt=request["prompt"], logprobs=0, extra_body=extras).choices[0]
    return {"tokens": choice.token_ids, "logprobs": choice.logprobs.token_logprobs}


def run(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    (folder / "result.json").write_text(json.dumps((served if job["served"] else offline)(job)))


def run_logged(folder: Path, checked: bool) -> None:
    """In a process group of its own, so that all its workers can be ended."""
    os.setpgrp()
    with (folder / "log.txt").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    if checked:
        report = folder / "report.json"
        report.unlink(missing_ok=True)
        subprocess.call([Path(sys.executable).with_name("npu-emu"), "check", "--json", report, "-m", __name__, folder])
        sys.exit(json.loads(report.read_text())["program_exit_code"])
    run(folder)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
