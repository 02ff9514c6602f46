"""Alert rules, their evaluation on the event stream, and delivery to a webhook."""
