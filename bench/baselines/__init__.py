"""What Volery is measured against."""
