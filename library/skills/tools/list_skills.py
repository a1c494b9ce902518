#!/usr/bin/env python3
"""Lists the name and description of each skill."""

import catalog


def list_skills(**_state: object) -> dict[str, object]:
    skills, warnings = catalog.load_skills()
    if not skills:
        raise ValueError(
            "\n".join(["the mount skills contains no valid SKILL.md", *warnings])
        )
    summaries = [
        {"name": name, "description": skills[name].description} for name in skills
    ]
    return {"skills": summaries, "warnings": warnings}


catalog.run_tool(list_skills)
