"""Paths and command lines that several test modules share."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
MCP_SERVER = Path(__file__).with_name("mcp_server.py")
CHATAGENT = [sys.executable, "-m", "chatagent"]
REAL_CACHE = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
