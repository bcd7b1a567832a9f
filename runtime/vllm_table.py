"""What becomes of each option of `vllm serve` and of vLLM's `LLM`, as of vLLM 0.36.

An option works, or is ignored because it cannot change a result here, or is refused with advice. Names have
underscores. A test checks docs/coming-from-vllm.md against this table.
"""

from dataclasses import dataclass

# These are hocket's own options too.
SAME = """
    allowed_origins api_key chat_template config data_parallel_size disable_custom_all_reduce download_dir dtype
    enable_auto_tool_choice enable_expert_parallel enable_prefix_caching enforce_eager generation_config
    gpu_memory_utilization grpc_port hf_overrides host kv_cache_dtype load_format max_model_len max_num_batched_tokens
    max_num_seqs model override_generation_config pipeline_parallel_size port quantization reasoning_parser revision
    seed served_model_name shutdown_timeout skip_tokenizer_init speculative_config ssl_certfile ssl_keyfile
    tensor_parallel_size tokenizer tokenizer_revision tool_call_parser
"""

# These work under another name. A dot leads to a key of a JSON option.
RENAMED = {
    "block_size": "page_size",
    "device_memory_utilization": "gpu_memory_utilization",
    "distributed_executor_backend": "launcher",
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
}

SHORT_FLAGS = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-O": "optimization_level",
    "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-n": "nnodes",
    "-r": "node_rank",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-asc": "api_server_count",
}

# For some of hocket's options: vLLM's name of a value, and hocket's.
VALUE_NAMES = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "launcher": {"mp": "local", "uni": "local"},
    "load_format": {"hf": "auto", "safetensors": "auto", "fastsafetensors": "auto", "runai_streamer": "auto"},
    "quantization": {
        "awq_marlin": "awq",
        "gptq_marlin": "gptq",
        "modelopt_fp4": "modelopt",
        "modelopt_mixed": "modelopt",
    },
}


@dataclass(frozen=True)
class Ignored:
    reason: str
    switches: str = ""  # The options that take no value on a command line, with spaces between them.
    options: str = ""  # Those that take one.

    @property
    def names(self) -> list[str]:
        return [*self.switches.split(), *self.options.split()]


@dataclass(frozen=True)
class Refused:
    advice: str
    options: str

    @property
    def names(self) -> list[str]:
        return self.options.split()


IGNORED = (
    Ignored(
        "hocket never runs a checkpoint's code.",
        switches="trust_remote_code",
        options="code_revision",
    ),
    Ignored(
        "The planner chooses the kernels and the CUDA graphs, and nothing goes through torch.compile.",
        switches="enable_flashinfer_autotune enable_flash_late_interaction monokernel use_fp64_gumbel use_replayssm",
        options="""
            additional_config attention_backend attention_config compilation_config cudagraph_capture_sizes
            gdn_prefill_backend ir_op_priority kda_decode_backend kda_prefill_backend kernel_config linear_backend
            mamba_backend mamba_prefill_backend mamba_ssu_algorithm max_cudagraph_capture_size max_seq_len_to_capture
            moe_backend optimization_level performance_mode replayssm_buffer_len sparse_indexer_topk_backend
            speculative_config.attention_backend speculative_config.enforce_eager speculative_config.moe_backend
        """,
    ),
    Ignored(
        "The scheduler always chunks prefills, schedules a step ahead, and recomputes what it preempts.",
        switches="""
            async_scheduling enable_chunked_prefill enable_prefill_hold long_prefill_token_threshold_adaptive
            scheduler_reserve_full_isl
        """,
        options="""
            async_scheduling_depth cache_aware_admission_threshold cache_aware_admission_window
            long_prefill_token_threshold max_num_scheduled_tokens pp_microbatch_min_tokens prefill_hold_max_wait
            prefill_hold_ttft_weight prefill_schedule_interval stream_interval swap_space watermark
        """,
    ),
    Ignored(
        "hocket lays out its cache, and hashes its pages, in one way.",
        switches="""
            disable_hybrid_kv_cache_manager enable_cumem_allocator enable_extensible_kv_cache
            enable_mamba_shared_prefix_checkpoint kv_sharing_fast_prefill
        """,
        options="""
            mamba_block_size mamba_cache_mode prefix_cache_retention_interval prefix_caching_hash_algo prefix_match_unit
        """,
    ),
    Ignored(
        "The planner chooses how ranks communicate. `--overlap` sets the use of micro-batches.",
        switches="""
            disable_nccl_for_dp_synchronization enable_batch_sharded_sampling enable_dbo enable_ep_weight_filter
            enable_hc_sp enable_shm_tensor_arena
        """,
        options="""
            all2all_backend data_parallel_backend dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
            dp_sync_interval expert_placement_strategy speculative_config.draft_tensor_parallel_size ubatch_size
        """,
    ),
    Ignored(
        "hocket has one loader, for safetensors.",
        switches="allow_deprecated_quantization release_weight_page_cache shuffle_safetensors_files use_tqdm_on_load",
        options="""
            ignore_patterns max_parallel_loading_workers model_loader_extra_config pt_load_map_location
            safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads
        """,
    ),
    Ignored(
        "Only a checkpoint's text model is loaded, and a request with an image, a video or audio is refused.",
        switches="""
            disable_chunked_mm_input interleave_mm_strings language_model_only mm_device_do_normalize skip_mm_profiling
        """,
        options="""
            allowed_local_media_path allowed_media_domains encoder_cache_size limit_mm_per_prompt media_io_kwargs
            mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_tp_mode
            mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type mm_processor_device
            mm_processor_kwargs mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc
            video_pruning_method video_pruning_rate
        """,
    ),
    Ignored(
        "These tune a feature whose own flag is refused.",
        switches="dcp_q_replicate fully_sharded_loras specialize_active_lora",
        options="""
            cp_kv_cache_interleave_size dcp_comm_backend dcp_kv_cache_interleave_size eplb_config lora_dtype
            max_cpu_loras max_expert_lora_rank max_lora_rank max_loras
        """,
    ),
    Ignored(
        "hocket logs no requests, and always has the same metrics.",
        switches="""
            aggregate_engine_logging cudagraph_metrics disable_log_requests disable_log_stats disable_uvicorn_access_log
            enable_log_deltas enable_log_outputs enable_log_requests enable_logging_iteration_details enable_mfu_metrics
            fail_on_environ_validation jit_monitor_verbose kv_cache_metrics log_error_stack
        """,
        options="""
            custom_histogram_buckets disable_access_log_for_endpoints jit_monitor_mode kv_cache_metrics_sample log_level
            logging_config max_log_len show_hidden_metrics_for_version uvicorn_log_level
        """,
    ),
    Ignored(
        "There is one server process, with its own limits and no API browser. It always reports cached tokens.",
        switches="disable_fastapi_docs enable_offline_docs enable_prompt_tokens_details enable_request_id_headers",
        options="api_server_count max_logprobs renderer_num_workers",
    ),
)

REFUSED = (
    Refused(
        "Start Ray on every node, and run one command with `--ray-address`.",
        """
            data_parallel_address data_parallel_coordinator_startup_timeout_seconds data_parallel_rpc_port
            data_parallel_size_local data_parallel_start_rank headless headless_client_handshake_address master_addr
            master_port nnodes node_rank
        """,
    ),
    Refused(
        "Use `--replicas`, which puts independent copies behind hocket's router.",
        """
            data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb data_parallel_rank
            data_parallel_supervisor_port dp_supervisor_probe_failure_threshold dp_supervisor_probe_interval_s
            dp_supervisor_probe_timeout_s elastic_ep_max_dp_size enable_elastic_ep
        """,
    ),
    Refused(
        "hocket does not split a context among ranks. Use `--dp`, which also stores each token once.",
        "decode_context_parallel_size prefill_context_parallel_size",
    ),
    Refused("hocket does not move experts between ranks. Drop it.", "enable_eplb"),
    Refused(
        "Replicas exchange no caches or weights. To keep evicted prefixes, use `--host-cache-gib`.",
        """
            ec_events_config ec_manager_config ec_transfer_config kv_events_config kv_offloading_backend
            kv_offloading_size kv_transfer_config max_async_kv_loads_per_step max_num_inflight_kv_loads
            model_share_config
        """,
    ),
    Refused("Give the cache's size with `--kv-cache-tokens`.", "kv_cache_memory_bytes num_gpu_blocks_override"),
    Refused("Use `--kv-cache-dtype` and `--kv-cache-8bit-layers`.", "kv_cache_dtype_skip_layers"),
    Refused(
        "hocket fixes the precision of recurrent states, and the size of sliding windows. Drop it.",
        """
            disable_sliding_window enable_mamba_cache_stochastic_rounding mamba_cache_dtype mamba_cache_philox_rounds
            mamba_ssm_cache_dtype swa_bounded_replay
        """,
    ),
    Refused(
        "Weights stay on the GPU. To make them fit, use `--quantization`, `--tp` or `--pp`.",
        """
            cpu_offload_gb cpu_offload_params offload_backend offload_group_size offload_num_in_group offload_params
            offload_prefetch_step
        """,
    ),
    Refused("Use `--quantization` and `--quantize-head`.", "quantization_config"),
    Refused(
        "hocket loads no adapters. Merge the adapter into the weights.",
        """
            default_mm_loras enable_lora enable_lora_embedding_modules enable_mixed_moe_lora_format
            enable_moe_shared_loras enable_tower_connector_lora lora_modules lora_split_k_reduction lora_target_modules
            max_lora_cls_labels
        """,
    ),
    Refused(
        "hocket cannot sleep or take new weights. Close the engine, and start another.",
        """
            checkpoint_prepare_on_startup enable_nccl_comm_suspend enable_sleep_mode sleep_mode_backend
            sleep_mode_offload_cudagraph sleep_preserve_parameter_names weight_transfer_config
        """,
    ),
    Refused(
        "hocket reads only checkpoints and tokenizers in the format of transformers. Use such a checkpoint.",
        "config_format tokenizer_mode",
    ),
    Refused("Change the model's config with `--hf-overrides`.", "hf_config_path rope_scaling rope_theta"),
    Refused("hocket always serves its own gRPC service beside HTTP, and not vLLM's. Drop it.", "grpc"),
    Refused("Put the token in the variable HF_TOKEN.", "hf_token"),
    Refused(
        "The checkpoint's own files decide its task and its pooling. Use a checkpoint that was saved for the task.",
        "convert pooler_config runner task",
    ),
    Refused(
        "hocket loads no plugins or classes. Drop it.",
        """
            endpoint_plugin_stop_timeout io_processor_plugin logits_processors middleware model_class_overrides
            model_impl reasoning_parser_plugin scheduler_cls tool_parser_plugin worker_cls worker_extension_cls
        """,
    ),
    Refused("hocket runs no tools. Have the client offer them and run them.", "tool_server"),
    Refused(
        "Choose GPUs with CUDA_VISIBLE_DEVICES, and cores with numactl.",
        "device_ids numa_bind numa_bind_cpus numa_bind_nodes",
    ),
    Refused(
        "Failed replicas always restart. Set the limits with `--step-timeout` and `--recovery-timeout`.",
        """
            all2all_timeout_seconds cpu_distributed_timeout_seconds distributed_timeout_seconds enable_fault_tolerance
            fault_tolerance_config watchdog_config
        """,
    ),
    Refused(
        "Use `--max-num-seqs` and `--max-queued-requests`.",
        "max_num_active_seqs max_num_queued_reqs max_num_queued_tokens",
    ),
    Refused("Calls take turns in the queue, and there is no other policy. Drop it.", "scheduling_policy"),
    Refused("Logprobs are those of the model, before any sampling option. Drop it.", "logprobs_mode"),
    Refused(
        "Set this in each request.",
        """
            default_chat_template_kwargs enable_force_include_usage masked_token_ids reasoning_config
            reasoning_effort_map return_tokens_as_token_ids structured_outputs_config tool_strict_level
        """,
    ),
    Refused(
        "Chats follow the server's template. Change that with `--chat-template`.",
        """
            anthropic_disabled_thinking_effort chat_template_config chat_template_content_format cohere_format
            cohere_is_reasoning_model exclude_tools_when_tool_choice_none response_role trust_request_chat_template
        """,
    ),
    Refused(
        "Put a reverse proxy in front of the server for this.",
        """
            allow_credentials allowed_headers allowed_methods enable_ssl_refresh root_path sse_keep_alive_interval
            ssl_ca_certs ssl_cert_reqs ssl_ciphers uds
        """,
    ),
    Refused(
        "hocket writes no traces or profiles. Use its metrics and `hocket bench`.",
        """
            collect_detailed_traces enable_layerwise_nvtx_tracing enable_per_request_metrics enable_server_load_tracking
            enable_trace_replay otlp_traces_endpoint per_request_spec_decode_metrics profiler_config
            ray_workers_use_nsight
        """,
    ),
    Refused(
        "hocket has no such input, output or route. Drop it.",
        """
            aux_output_config diffusion_config enable_mm_embeds enable_prompt_embeds enable_prompt_token_ids
            enable_return_routed_experts enable_scale_out enable_tokenizer_info_endpoint engram_config fingerprint_mode
            fingerprint_value max_tokenize_tokens mm_encoder_fp8_scale_save_every_wrap mm_encoder_fp8_scale_save_margin
            mm_encoder_fp8_scale_save_path mm_encoder_only mm_tensor_refs_config return_sampling_mask tokens_only
            trust_request_mm_kwargs watermark_config
        """,
    ),
)

# At these values a refused option asks for what hocket does anyway, so it is ignored. So is a switch that is off.
HARMLESS_VALUES = {
    "chat_template_content_format": ("auto",),
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none"),
    "cpu_offload_gb": ("0", "0.0"),
    "decode_context_parallel_size": ("1",),
    "logprobs_mode": ("raw_logprobs",),
    "mamba_cache_dtype": ("auto",),
    "mamba_ssm_cache_dtype": ("auto", "float32"),
    "model_impl": ("auto", "vllm"),
    "nnodes": ("1",),
    "node_rank": ("0",),
    "prefill_context_parallel_size": ("1",),
    "response_role": ("assistant",),
    "runner": ("auto",),
    "scheduling_policy": ("fcfs",),
    "task": ("auto",),
    "tokenizer_mode": ("auto", "hf"),
}
