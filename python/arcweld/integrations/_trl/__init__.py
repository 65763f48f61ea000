"""What `arcweld.integrations.trl` puts in the place of TRL's heads and losses."""
