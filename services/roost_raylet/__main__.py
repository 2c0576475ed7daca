"""`python -m roost_raylet`: make this machine a node."""

from roost.system.lean_imports import lean_imports

if __name__ == "__main__":
    with lean_imports():
        from roost_raylet.command_line import main

    main()
