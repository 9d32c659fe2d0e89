"""What a Trainer's own objects do once it has the plugin."""
