"""The same as `lit-adapt select`.

This file has the name of a standard module, which `subprocess` and `socket` import. Python looks
in a script's directory first, so this file replaces itself with the standard module on import.
"""

if __name__ == "select":
    import os
    import sys

    search_path = sys.path[:]
    script_directory = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in search_path if os.path.realpath(entry) != script_directory]
    del sys.modules["select"]
    try:
        import select  # noqa: F401
    finally:
        sys.path[:] = search_path
elif __name__ == "__main__":
    import sys

    from lit_adapt.cli import main

    sys.exit(main(["select", *sys.argv[1:]]))
