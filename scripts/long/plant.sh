#!/usr/bin/env bash
# Plants each fault in turn. It needs Python, and takes a build for each.
exec python3 "$(dirname "$0")/../plant.py"
