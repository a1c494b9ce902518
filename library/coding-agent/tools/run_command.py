#!/usr/bin/env python3
"""Runs a shell command. heddle has asked the user first."""

import project

project.run_tool(project.run_command)
