"""A storage back end for SGLang's hierarchical cache. Only `backend` imports SGLang."""
