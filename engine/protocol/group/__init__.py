"""How the ranks of one side meet and agree."""
