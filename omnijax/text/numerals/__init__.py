"""Writes numbers, dates, money, units and addresses as the words that a person would say."""
