"""What `bench`, `collect`, `estimate` and `doctor` share: cases, the processes that time them, and the stored table."""
