"""`kvferry doctor`: what this machine has, a trial of each transport and kernel, and checks of live peers."""
