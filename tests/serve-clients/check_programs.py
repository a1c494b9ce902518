"""Runs the JavaScript SDK and promtool against a server. Usage: check_programs.py HEDDLE"""

import os
import subprocess
import sys
import urllib.request
from pathlib import Path

from fixture import ANSWER, TOKEN, start_server


def main(heddle):
    with start_server(heddle) as server:
        env = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": TOKEN}
        script = Path(__file__).with_name("check_openai.cjs")
        subprocess.run(["node", script, ANSWER], env=os.environ | env, check=True)
        assert server.count_tool_calls() == 4, "a retry ran a tool again"

        headers = {"authorization": f"Bearer {TOKEN}"}
        request = urllib.request.Request(f"{server.url}/metrics", headers=headers)
        metrics = urllib.request.urlopen(request).read()
        assert b'heddle_run_errors_total{bundle="clerk",type="LLMError"} 2' in metrics
        subprocess.run(["promtool", "check", "metrics"], input=metrics, check=True)
        print("promtool: ok")


if __name__ == "__main__":
    main(*sys.argv[1:])
