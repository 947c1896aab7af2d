"""The transfer back end. Only `backend` imports SGLang, which calls the other classes by their shape."""
