"""Cache specs from Hugging Face configs: `fields` reads one, `families` knows it, `layers` sizes it."""
