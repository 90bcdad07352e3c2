"""The plain types that every layer shares: options, results, events and errors."""
