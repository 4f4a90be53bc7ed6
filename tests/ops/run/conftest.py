from cli.conftest import folder, xent

__all__ = ["folder", "xent"]
