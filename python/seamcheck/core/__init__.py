"""The compiled library, and the words and arrays that it speaks in."""
