"""What `bench`, `collect`, `estimate` and `doctor` share: cases, the code that times them, and the stored table."""
