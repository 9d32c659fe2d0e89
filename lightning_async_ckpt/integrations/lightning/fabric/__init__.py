"""What a Fabric does once it has the plugin."""
