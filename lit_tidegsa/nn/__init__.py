"""The decoder, its mixers, TIDE and their costs. They need torch alone."""
