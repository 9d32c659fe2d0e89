"""ModelCheckpoint, with saves that commit later and on any store."""
