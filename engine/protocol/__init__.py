"""The pure core: events and the time go in, actions come out. `node` is the way in."""
