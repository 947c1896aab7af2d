"""What a cache holds, who holds which part, and who sends what to whom."""
