"""`kvferry doctor`: what this machine has, and a trial of each transport and kernel back end."""
