"""The speed and memory comparisons behind `bench`, `demo` and the bench folder."""
