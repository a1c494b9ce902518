#!/usr/bin/env python3
"""Runs a shell command. heddle has asked the user first."""

import catalog
from processes import run_program

catalog.run_tool(lambda command: run_program(["sh", "-c", command]))
