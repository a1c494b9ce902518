import unittest

from stats import median


class Median(unittest.TestCase):
    def test_odd_count(self) -> None:
        self.assertEqual(median([9, 1, 5]), 5)

    def test_even_count(self) -> None:
        self.assertEqual(median([4, 1, 2, 3]), 2.5)
