"""Front ends with the interfaces of lime, shap and captum. docs/migration.md lists how they differ."""
