"""`kvferry replay`: a trace's requests through real engines and a prefix cache, with every block checked."""
