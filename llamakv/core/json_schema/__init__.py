"""JSON Schemas as people send them: repair one, put it in the normal form, and check a value."""
