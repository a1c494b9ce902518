#!/usr/bin/env python3
"""Lists the project's files."""

import project

project.run_tool(lambda path: project.format_page(project.list_files(path)))
