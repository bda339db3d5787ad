"""How each model writes its reasoning and its tool calls: one file a chat format, listed in table.py.

base.py says what a format consists of. markers.py, scanner.py, calls.py and think.py hold what formats share.
"""
